# Any directory of images, without labels.
format: images
root: ???
image_size: null
