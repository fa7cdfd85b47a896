"""What the task `detect` is made of: boxes, the layouts that hold them, and COCO's score."""
