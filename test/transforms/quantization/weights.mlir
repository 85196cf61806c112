// RUN: opt-tool %s --pass apply-quantization --split-input-file --verify-diagnostics | filecheck %s

!image = tensor<1x1x1x1x1x3x3x2xf32>

func.func @main_graph(%x: !image) -> (!image, !image, !image) {
  // Each row has its own scale. Tied layers share the integers.
  // CHECK:      %[[INTEGERS:\w+]] = barracuda.constant dense<{{\[+}}127, -32{{[], []+}}10, -127{{\]+}}>
  // CHECK-NEXT: %[[SCALES:\w+]] = barracuda.constant dense<{{\[+}}1.0{{[], []+}}0.5{{\]+}}>
  // CHECK-NEXT: %[[W:\w+]] = barracuda.dequantize %[[INTEGERS]], %[[SCALES]]
  // CHECK-NEXT: barracuda.conv %x, %[[W]] strides=[1, 1] :
  %w = barracuda.constant dense<[[[[[[[[127.0, -31.9]]]]], [[[[[5.1, -63.5]]]]]]]]> : tensor<1x1x2x1x1x1x1x2xf32>
  %a = barracuda.conv %x, %w strides=[1, 1] {quantization.precision = "weight-only"} : !image

  // A pointwise convolution becomes a dense layer, which has a range for each pixel.
  // CHECK-NEXT: barracuda.dense %x, %[[W]] activation=relu quantize_input=true
  %b = barracuda.conv %x, %w activation=relu strides=[1, 1] {quantization.precision = "dynamic"} : !image

  // CHECK-NEXT: barracuda.conv %x, %w strides
  %c = barracuda.conv %x, %w strides=[1, 1] : !image
  return %a, %b, %c : !image, !image, !image
}

// -----

func.func @main_graph(%ids: tensor<1x1x1x1x1x1x1x3xi64>) -> tensor<1x1x3x1x1x1x1x64xf32> {
  // CHECK:      barracuda.constant dense<7> : tensor<1x1x5x1x1x1x1x64xi4>
  // CHECK-NEXT: barracuda.constant dense<0.5> : tensor<1x1x5x1x1x1x1x2xf32>
  // CHECK-NEXT: %[[TABLE:\w+]] = barracuda.dequantize {{.*}} block_size=32
  // CHECK-NEXT: barracuda.gather %[[TABLE]], %ids
  %table = barracuda.constant dense<3.5> : tensor<1x1x5x1x1x1x1x64xf32>
  %y = barracuda.gather %table, %ids axis=N {quantization.precision = "int4"} : tensor<1x1x3x1x1x1x1x64xf32>
  return %y : tensor<1x1x3x1x1x1x1x64xf32>
}

// -----

!vector = tensor<1x1x1x1x1x1x1x2xf32>

func.func @main_graph(%x: !vector) -> !vector {
  %w = barracuda.constant dense<1.0> : tensor<1x1x2x1x1x1x1x2xf32>
  // A row is shorter than a block.
  // expected-error @below {{the layer does not support the precision 'int4'}}
  %y = barracuda.dense %x, %w {quantization.precision = "int4"} : !vector
  return %y : !vector
}
