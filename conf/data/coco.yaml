# COCO JSON, in COCO's layout or Roboflow's.
format: coco
root: ???
image_size: null
