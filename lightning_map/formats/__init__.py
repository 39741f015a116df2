"""Saved truths and predictions: one reader for each format, and the steps that join two sides into one state."""

# Here, where the command line can read them without importing torch.
FORMATS = ("coco", "yolo", "voc", "dota", "text")
