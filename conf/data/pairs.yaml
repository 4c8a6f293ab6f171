# Input images with a target image for each, for image-to-image models.
format: pairs
root: ???
image_size: null
