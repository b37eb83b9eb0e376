"""Methods trained over seeds, with intervals and paired differences."""
