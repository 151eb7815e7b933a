"""Asynchronous actors, a learner and an evaluator, on the task of cartpole.py.

    runfold run -- python examples/actors.py

Only the learner counts iterations, and only the learner is waited for. The others are guests:
an actor's values go to the iteration that the learner is working on, and the evaluator's go to
the iteration that it was given, however late they come.
"""

import argparse
import multiprocessing

import gymnasium
import numpy as np
from cartpole import LEARNING_RATE, collect

from runfold import Producer

ACTORS = 3
EVALUATE_EVERY = 10


def act(number, batches, weights, gradients):
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(number)
    with Producer(worker=f"actor-{number}", guest=True) as metrics:
        for _ in range(batches):
            gradient, returns = collect(env, np.array(weights), rng)
            metrics.log_values("actor/return", returns, reduce="summary")
            metrics.log_value("actor/steps", sum(returns), reduce="lifetime_sum")
            metrics.flush()  # An actor does not know the iteration.
            gradients.put((gradient, sum(returns)))


def evaluate(checkpoints):
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(ACTORS)
    with Producer(worker="evaluator", guest=True) as metrics:
        for iteration, weights in iter(checkpoints.get, None):
            _, returns = collect(env, weights, rng)
            metrics.log_values("eval/return", returns)
            metrics.flush(iteration)  # The learner has moved on, so this revises that result.


def learn(iterations, weights, gradients, checkpoints):
    with Producer(worker="learner", world_size=1) as metrics:
        for iteration in range(iterations):
            for _ in range(ACTORS):  # From whichever actors are quickest.
                with metrics.log_time("learner/wait", reduce="sum"):
                    gradient, steps = gradients.get(timeout=60)
                weights[:] = np.array(weights) + LEARNING_RATE / ACTORS * gradient
                metrics.log_value("learner/steps", steps, reduce="lifetime_sum")
            metrics.flush(iteration)
            if iteration % EVALUATE_EVERY == 0 or iteration == iterations - 1:
                checkpoints.put((iteration, np.array(weights)))
    checkpoints.put(None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=50)
    iterations = parser.parse_args().iterations

    context = multiprocessing.get_context("spawn")
    weights, gradients, checkpoints = context.Array("d", 4), context.Queue(), context.Queue()
    jobs = [(act, (number, iterations, weights, gradients)) for number in range(ACTORS)]
    jobs.append((evaluate, (checkpoints,)))
    guests = [context.Process(target=job, args=args, daemon=True) for job, args in jobs]
    for guest in guests:
        guest.start()
    learn(iterations, weights, gradients, checkpoints)
    for guest in guests:
        guest.join()


if __name__ == "__main__":
    main()
