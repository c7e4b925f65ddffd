"""Each task is a package, which the rest of seqlab never imports. The files beside them are what tasks share."""
