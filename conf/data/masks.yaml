# Images with a mask of class indices for each, for semantic segmentation.
format: masks
root: ???
image_size: null
