"""Questions beyond the mAP: error types, confusions, confidence thresholds and resampling."""
