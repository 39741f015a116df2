"""Choices and defaults that the command line's help shares with the library. This imports nothing, so help is quick."""

IOU_TYPES = ("bbox", "segm", "boundary", "keypoints")
PREDICTION_FORMATS = ("coco", "yolo", "voc", "dota", "text", "csv", "activitynet")
FORMATS = (*PREDICTION_FORMATS, "cvat", "labelme")
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
JOINS = ("id", "name")
YOLO_TASKS = ("detect", "segment", "pose", "obb")

#: The score and the overlap at which Ultralytics fills its confusion matrix.
CONFIDENCE, CONFUSION_IOU = 0.25, 0.45
