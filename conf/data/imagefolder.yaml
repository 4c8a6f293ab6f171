# A directory of images for each class.
format: imagefolder
root: ???
image_size: null
