# Pascal VOC XML.
format: voc
root: ???
image_size: null
