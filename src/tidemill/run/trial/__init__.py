"""`tidemill try`: playing a config's episodes in this process, with no Ray and no training."""
