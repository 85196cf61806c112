// RUN: opt-tool %s -p litert-tune --elide-weights | filecheck %s

!image = tensor<1x1x1x1x1x5x9x8xf32>
// The top and bottom rows of the kernel read only padding.
// CHECK-LABEL: @dilation_above_height
// CHECK:       barracuda.constant {{.*}} : tensor<1x1x8x1x1x1x3x8xf32>
// CHECK-NEXT:  barracuda.conv {{.*}} pads=[0, 6, 0, 6]
func.func @dilation_above_height(%x: !image) -> !image {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x3x3x8xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[6, 6, 6, 6] dilations=[6, 6] : !image
  return %y : !image
}

// Infinite weights give NaN on the padding, and 15 taps would not fill a depthwise microkernel.
// CHECK-LABEL: @kernel_is_not_trimmed
// CHECK:       barracuda.conv %x, %infinite
// CHECK:       barracuda.conv %x, %depthwise
func.func @kernel_is_not_trimmed(%x: !image) -> (!image, !image) {
  %infinite = barracuda.constant dense<0x7F800000> : tensor<1x1x8x1x1x3x3x8xf32>
  %y = barracuda.conv %x, %infinite strides=[1, 1] pads=[6, 6, 6, 6] dilations=[6, 6] : !image
  %depthwise = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x5x5x1xf32>
  %z = barracuda.conv %x, %depthwise strides=[1, 1] pads=[6, 6, 6, 6] dilations=[3, 3] groups=8 : !image
  return %y, %z : !image, !image
}

!deep = tensor<1x1x1x1x1x9x9x256xf32>
// Each tap is a dense layer on the pixels that it reads: 3x3 for a corner, 9x9 for the center.
// CHECK-LABEL:   @dense_layer_per_tap
// CHECK:         barracuda.dense {{.*}} : tensor<1x1x1x1x1x3x3x256xf32>
// CHECK:         barracuda.dense %x
// CHECK-COUNT-8: barracuda.add
// CHECK-NEXT:    barracuda.relu
func.func @dense_layer_per_tap(%x: !deep) -> !deep {
  %w = barracuda.constant dense<1.0> : tensor<1x1x256x1x1x3x3x256xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[6, 6, 6, 6] dilations=[6, 6] activation=relu : !deep
  return %y : !deep
}

!large = tensor<1x1x1x1x1x56x56x64xf32>
// On a large image, the additions cost more than the multiplications with the padding.
// CHECK-LABEL: @kernel_is_not_split
// CHECK:       barracuda.conv %x, %w
func.func @kernel_is_not_split(%x: !large) -> !large {
  %w = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x3x3x64xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : !large
  return %y : !large
}
