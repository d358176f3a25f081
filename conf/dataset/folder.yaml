# Your own photos. The other data sets take the same keys.
name: folder
root: null  # one folder a class, or train/ and test/ (or val/) that hold them
classes: null  # [a,b] picks some
hold_out: null  # test on this share of the training photos; null: the set's own test photos, or else 0.2
seed: 0  # of that share, and of the demo's pictures
