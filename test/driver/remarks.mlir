// RUN: opt-tool %s -p 'layout-nhwc{io=keep}' --remarks --verify-diagnostics -o /dev/null

// A remark has the location of the node that the transpose was inserted for.
func.func @main_graph(%x: tensor<1x2x4x4xf32>) -> tensor<1x2x1x1xf32> {
  // expected-remark @+1 {{input 'input_0' is in ONNX order, but an unnamed max_pool requires}}
  %y = "onnx.MaxPool"(%x) {kernel_shape = [3, 3], strides = [2, 2]} : (tensor<1x2x4x4xf32>) -> tensor<1x2x1x1xf32>
  onnx.Return %y : tensor<1x2x1x1xf32>
}
