"""Four worker processes learn to balance a pole, by policy gradient.

    runfold run -- python examples/cartpole.py

Each worker logs only what it has seen. runfold merges the four into one result per iteration.
"""

import argparse
import multiprocessing
import time

import gymnasium
import numpy as np

from runfold import Producer

WORKERS = 4
STEPS_PER_BATCH = 2000
LEARNING_RATE = 1.2
DISCOUNT = 0.99
SCALE = np.array([1.0, 1.0, 10.0, 1.0])  # The pole's angle is small beside the other inputs.


def play(env, weights, rng):
    """One episode. Returns the gradient of each action's log-probability."""
    state, _ = env.reset(seed=int(rng.integers(2**31)))
    scores, done = [], False
    while not done:
        inputs = state * SCALE
        right = 1 / (1 + np.exp(-inputs @ weights))
        action = int(rng.random() < right)
        scores.append((action - right) * inputs)
        state, _, fell, timed_out, _ = env.step(action)
        done = fell or timed_out
    return np.array(scores)


def collect(env, weights, rng):
    """A batch of whole episodes. Returns the policy gradient, and each episode's return."""
    episodes, returns = [], []
    while sum(returns) < STEPS_PER_BATCH:
        episodes.append(play(env, weights, rng))
        returns.append(len(episodes[-1]))  # Every step is rewarded with 1.
    to_go = np.concatenate([1 - DISCOUNT ** np.arange(steps, 0, -1) for steps in returns])
    advantages = (to_go - to_go.mean()) / to_go.std()
    return advantages @ np.concatenate(episodes) / len(advantages), returns


def work(rank, learner, args):
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(rank)
    config = {"env": "CartPole-v1", "learning_rate": LEARNING_RATE, "discount": DISCOUNT}
    # With no checkpoint there is nothing to keep: an earlier job of this name is archived.
    with Producer(
        worker=rank, world_size=WORKERS, resume_from=-1, config=config, enabled=args.metrics
    ) as metrics:
        learner.send("ready")
        for iteration in range(args.iterations):
            weights = learner.recv()
            with metrics.log_time("time/collect"):
                gradient, returns = collect(env, weights, rng)
            metrics.log_values("episode/return", returns, percentiles=[10, 90])
            metrics.log_value(
                "env_steps", sum(returns), reduce="lifetime_sum", with_throughput=True
            )
            metrics.flush(iteration)
            learner.send(gradient)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--no-metrics", dest="metrics", action="store_false")
    args = parser.parse_args()

    context, workers = multiprocessing.get_context("spawn"), {}
    for rank in range(WORKERS):
        ours, theirs = context.Pipe()
        workers[ours] = context.Process(target=work, args=(rank, theirs, args), daemon=True)
        workers[ours].start()
        theirs.close()  # So that `recv` fails if the worker dies.
    for pipe in workers:
        pipe.recv()

    weights, started = np.zeros(4), time.perf_counter()
    for _ in range(args.iterations):
        for pipe in workers:
            pipe.send(weights)
        weights += LEARNING_RATE * np.mean([pipe.recv() for pipe in workers], axis=0)
    elapsed_s = time.perf_counter() - started

    for worker in workers.values():
        worker.join()
    print(f"trained in {elapsed_s:.3f} s")


if __name__ == "__main__":
    main()
