"""Write a small, untrained style-transfer network and a style image into the current directory."""

import numpy as np
import onnx

MODEL_TEXT = """
<ir_version: 10, opset_import: ["": 21]>
style_transfer (uint8[1,H,W,3] photo, float[1,3,SH,SW] style) => (uint8[1,H,W,3] picture) <
  float max_pixel = {255}, int64[1] vector_shape = {-1}, int64[8] pads = {0,0,1,1,0,0,1,1},
  float[4] scales = {1,1,2,2}
> {
  # The style branch computes the scale and the bias of each instance norm.
  s1 = Conv<strides = [2,2]>(style, style_weights)
  s2 = Relu(s1)
  s3 = GlobalAveragePool(s2)
  s4 = Flatten(s3)
  s5 = Gemm(s4, style_head)
  s6 = Reshape(s5, vector_shape)
  scale1, bias1, scale2, bias2 = Split<num_outputs = 4>(s6)

  # Pre-processing
  p1 = Cast<to = 1>(photo)
  p2 = Transpose<perm = [0,3,1,2]>(p1)
  frame = Div(p2, max_pixel)

  # The network that runs for each frame
  e1 = Pad<mode = "reflect">(frame, pads)
  e2 = Conv<strides = [2,2]>(e1, encoder)
  e3 = InstanceNormalization(e2, scale1, bias1)
  e4 = Relu(e3)
  m1 = Pad<mode = "reflect">(e4, pads)
  m2 = Conv(m1, middle)
  m3 = InstanceNormalization(m2, scale2, bias2)
  m4 = Relu(m3)
  d1 = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(m4, , scales)
  d2 = Pad<mode = "reflect">(d1, pads)
  d3 = Conv(d2, decoder)
  stylized = Sigmoid(d3)

  # Post-processing
  q1 = Mul(stylized, max_pixel)
  q2 = Transpose<perm = [0,2,3,1]>(q1)
  picture = Cast<to = 2>(q2)
}
"""
WEIGHT_SHAPES = {
    "style_weights": (16, 3, 3, 3),
    "style_head": (16, 32),
    "encoder": (8, 3, 3, 3),
    "middle": (8, 8, 3, 3),
    "decoder": (3, 8, 3, 3),
}

rng = np.random.default_rng(0)
model = onnx.parser.parse_model(MODEL_TEXT)
for name, shape in WEIGHT_SHAPES.items():
    weights = rng.normal(0, 0.3, shape).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
onnx.save(model, "style_transfer.onnx")
np.save("style.npy", rng.random((1, 3, 64, 64), np.float32))
