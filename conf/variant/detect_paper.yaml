# @package _global_
# Nearer to voc-release5: an SVM on warped boxes first, no smoothing, and its longer schedule.
task:
  rounds:
    warped: [200]
    grouped: [200, 200, 200, 200]
    roots: [200]
    parts: [200, 200, 200, 200, 200, 200, 200, 200, 2500]
  svm:
    smoothing: 0
