# Felzenszwalb's 31 channels, and one that marks cells beyond the image.
name: hog
keep_border: true  # the outer ring of cells has features too; voc-release5 drops it
