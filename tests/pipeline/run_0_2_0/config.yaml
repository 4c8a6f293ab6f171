model:
  loader: custom
  weights: null
  trusted: false
  dynamic_size: false
  _target_: mine.build
  trained: null
  preprocessing:
    size:
    - 224
    - 224
    resize: crop
    crop_fraction: 0.875
    interpolation: bilinear
    channels: rgb
    mean:
    - 0.485
    - 0.456
    - 0.406
    std:
    - 0.229
    - 0.224
    - 0.225
  outputs: null
  classes: null
data:
  format: custom
  root: null
  train: null
  val: null
  val_fraction: 0.2
  image_size: null
  _target_: mine.batches
  arguments: {}
  max_batches: 256
stages:
  quantize:
    uses: quantize
    weight_bits: 8
    activation_bits: 8
    per_channel: true
    symmetric: false
    method: mse
    percentile: 99.99
    equalize: true
    correction: batchnorm
    rounding: auto
    layers: {}
    exclude: []
    max_drop: null
    max_damage: 0.25
    sensitivity: false
    input: model
    samples: 128
  export:
    uses: export
    score_threshold: 0.25
    iou_threshold: 0.65
    max_detections: 300
    opset: null
    batch: null
    size: null
    fp16: false
    preprocess: false
    nms: null
    float_where_slower: true
    input: quantize
    testcase: null
    register_as: null
  baseline:
    uses: export
    score_threshold: 0.25
    iou_threshold: 0.65
    max_detections: 300
    opset: null
    batch: null
    size: null
    fp16: false
    preprocess: false
    nms: null
    float_where_slower: true
    input: model
    testcase: null
    register_as: null
  validate:
    uses: validate
    input: export
    against: baseline
    max_drop: null
    max_error: 0.1
    min_speedup: null
    max_latency_ms: null
    batch_size: 1
    threads: null
    seconds: 0.05
    pictures: 4
tracking:
  enabled: false
  uri: null
  experiment: null
  run_name: null
  tags: {}
target: onnxruntime
device: auto
seed: 0
cache_dir: outputs/cache
cache_max_gb: 20.0
plugins: []
objective: null
profile: false
