"""A search for PPO's settings with Optuna: pip install optuna, then run this file.

Each trial is a run for each of a few seeds. The winner's score is the luckiest of many, so train
its settings again on new seeds before reporting it.
"""

import argparse

import optuna

import marl_arena

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=10)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--out", default="runs/search")
flags = parser.parse_args()


def objective(trial):
    settings = {
        "lr": trial.suggest_float("lr", 1e-4, 1e-2, log=True),
        "epochs": trial.suggest_int("epochs", 2, 10),
    }
    trained = marl_arena.train(
        "CartPole-v1",
        algo="ppo",
        set=settings,
        steps=flags.steps,
        seeds=flags.seeds,
        out=f"{flags.out}/trial-{trial.number}",
        progress=False,
    )
    return trained.evaluation.iqm


study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=flags.trials)
best = study.best_trial
print(f"trial {best.number} is the best, with {best.value:.1f}: {best.params}")
