defaults:
  - open_sections
  - model: yolo
  - data: demo
  - hardware: local
  - tracking: mlflow
  - override hydra/job_logging: stdout
  - _self_

stages: {}
goal:  # a recipe passes these on to its stages, as in `max_drop: ${goal.max_drop}`
  max_drop: auto  # the metric's own limit, 0.01 for most
  timeout_minutes: 30
  max_latency_ms: null
  max_size_mb: null
target: onnxruntime  # or openvino, tensorrt
device: auto
seed: 0
cache_dir: outputs/cache
cache_max_gb: 20
profile: false  # every `train` node logs a Chrome trace
plugins: []  # modules that register stages, tasks, metrics, sources, targets or hardware
objective: null  # for a sweeper: accuracy, latency, size or node.metric, or a list of them

hydra:
  job_logging:
    root:
      level: WARNING
  job:
    name: qpipe
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: ${hydra.runtime.cwd}/outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  callbacks:
    secret_redaction:
      _target_: qpipe.cli.redaction.SecretRedaction
    sweep_report:
      _target_: qpipe.cli.sweeps.SweepReport
