# Your own photos. The other data sets take the same keys.
name: folder
root: null  # one folder a class, or train/ and test/ (or val/) that hold them
annotations: null  # for dataset=coco: its file, if that lies elsewhere or there are several
classes: null  # [a,b] picks some
hold_out: null  # test on this share of the training photos; null: the set's own test photos, or else 0.2
test_every: 1  # 4 tests on a fixed quarter of the set's own test photos
seed: 0  # of that share, of the splits of ethz, inria_horses and pennfudan, and of the demo's pictures
splits: 1  # train this many times, on seeds that count up from that one, and report the mean and the spread
