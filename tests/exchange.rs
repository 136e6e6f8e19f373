//! Models to and from Keras, ONNX and PyTorch.
