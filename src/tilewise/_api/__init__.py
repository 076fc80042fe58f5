"""The public calls. Each gathers its arguments into Tensors and Options, and hands them down."""
