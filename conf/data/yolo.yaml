# YOLO text labels with a data.yaml.
format: yolo
root: ???
image_size: null
