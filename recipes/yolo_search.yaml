# Search pruning and calibration with Optuna, and ship the fastest file that stays accurate. Needs the `sweeps` extra.
#   qpipe +recipe=yolo_search data=voc data.root=/data/cells hydra.sweeper.n_trials=20
defaults:
  - yolo_prune_qat
  - override /hydra/sweeper: optuna
  - _self_

objective: [accuracy, latency]

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0  # an interrupted search then proposes the same trials again, and finds them in the cache
      n_startup_trials: 6
    params:
      stages.prune.ratio: choice(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
      stages.quantize.method: choice(mse, percentile, minmax)
