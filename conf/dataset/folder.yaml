# Your own photos. The other data sets take the same keys.
name: folder
root: null  # one folder a class, or train/ and test/ (or val/) that hold them
annotations: null  # the COCO file, data.yaml, or folder of VOC or YOLO files, if that lies elsewhere or there are several
split_folders: null  # whether folders called train, val or test are splits; null: where the whole layout says so
boxes_on: null  # upright or stored: the picture that a turned photo's boxes were drawn on; null: as the set's sizes show
min_score: null  # model-labelled boxes that have a lower score are neither positives nor negatives
skip_bad: false  # true leaves out the photos and annotations that cannot be read; false lists them and stops
download: false  # true fetches a public set into its folder, if that is empty
classes: null  # [a,b] picks some
hold_out: null  # test on this share of the training photos; null: the set's own test photos, or else 0.2
test_every: 1  # 4 tests on a fixed quarter of the set's own test photos
seed: 0  # of that share, of the splits of ethz, inria_horses and pennfudan, and of the demo's pictures
splits: 1  # train this many times, on seeds that count up from that one, and report the mean and the spread
