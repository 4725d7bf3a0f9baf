"""`tidemill export`: a run's weights as a folder to ship."""
