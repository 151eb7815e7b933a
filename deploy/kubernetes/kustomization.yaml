# kubectl apply -k deploy/kubernetes, once the namespace and the secret exist. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: runfold
resources:
  - redis.yaml
  - aggregator.yaml
images:
  - name: runfold
    # Where you have pushed the image of deploy/Dockerfile.
    newName: registry.example.com/runfold
    newTag: 0.1.0
