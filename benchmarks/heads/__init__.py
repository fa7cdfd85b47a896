"""Ultralytics' keypoints, masks and rotated boxes, against that library's own validator."""

import os

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
