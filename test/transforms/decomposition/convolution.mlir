// RUN: opt-tool %s -p 'decompose{layers=auto_pad,window_1d,conv_3d,dilation_zeros,dilation_taps,depthwise_multiplier,conv_transpose}' | filecheck %s
// RUN: opt-tool %s -p 'decompose{layers=conv_groups,conv_transpose_pads}' | filecheck %s --check-prefix=OTHER

// CHECK-LABEL: @same_padding
// CHECK: barracuda.conv {{.*}} strides=[1, 2] pads=[0, 1, 0, 0] :
func.func @same_padding(%x: tensor<1x1x1x1x1x1x8x2xf32>, %w: tensor<1x1x2x1x1x1x3x2xf32>) -> tensor<1x1x1x1x1x1x4x2xf32> {
  %y = barracuda.conv %x, %w strides=[2] auto_pad=SAME_LOWER : tensor<1x1x1x1x1x1x4x2xf32>
  return %y : tensor<1x1x1x1x1x1x4x2xf32>
}

// CHECK-LABEL: @same_padding_dynamic_size
// CHECK: auto_pad=SAME_LOWER
func.func @same_padding_dynamic_size(%x: tensor<1x1x1x1x1x1x?x2xf32>, %w: tensor<1x1x2x1x1x1x3x2xf32>) -> tensor<1x1x1x1x1x1x?x2xf32> {
  %y = barracuda.conv %x, %w strides=[2] auto_pad=SAME_LOWER : tensor<1x1x1x1x1x1x?x2xf32>
  return %y : tensor<1x1x1x1x1x1x?x2xf32>
}

// CHECK-LABEL: @small_dilation
// CHECK: barracuda.constant dense<{{\[+}}1.0], [0.0], [2.0{{\]+}}>
// CHECK-NEXT: barracuda.conv {{.*}} strides=[1, 1] :
func.func @small_dilation(%x: tensor<1x1x1x1x1x1x8x1xf32>) -> tensor<1x1x1x1x1x1x6x1xf32> {
  %w = barracuda.constant dense<[[[[[[[[1.0], [2.0]]]]]]]]> : tensor<1x1x1x1x1x1x2x1xf32>
  %y = barracuda.conv %x, %w strides=[1] dilations=[2] : tensor<1x1x1x1x1x1x6x1xf32>
  return %y : tensor<1x1x1x1x1x1x6x1xf32>
}

// Inserting zeros would grow the kernel more than 4x. The activation follows the sum.
// CHECK-LABEL: @large_dilation
// CHECK: barracuda.slice {{.*}} axes=W starts=[0] ends=[-20]
// CHECK: barracuda.slice {{.*}} axes=W starts=[20]
// CHECK: barracuda.add
// CHECK-NEXT: barracuda.relu
func.func @large_dilation(%x: tensor<1x1x1x1x1x1x?x1xf32>) -> tensor<1x1x1x1x1x1x?x1xf32> {
  %w = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x1x2x1xf32>
  %y = barracuda.conv %x, %w activation=relu strides=[1] dilations=[20] : tensor<1x1x1x1x1x1x?x1xf32>
  return %y : tensor<1x1x1x1x1x1x?x1xf32>
}

// CHECK-LABEL: @depth_multiplier
// CHECK: dense<{{\[+}}0, 0, 1, 1{{\]+}}>
// CHECK: barracuda.conv {{.*}} groups=4
// OTHER-LABEL: @depth_multiplier
// OTHER-COUNT-2: barracuda.conv {{.*}} strides=[1, 1] : tensor<1x1x1x1x1x3x3x2xf32>
// OTHER-NEXT: barracuda.concat {{.*}} axis=C
func.func @depth_multiplier(%x: tensor<1x1x1x1x1x3x3x2xf32>, %w: tensor<1x1x4x1x1x1x1x1xf32>) -> tensor<1x1x1x1x1x3x3x4xf32> {
  %y = barracuda.conv %x, %w strides=[1, 1] groups=2 : tensor<1x1x1x1x1x3x3x4xf32>
  return %y : tensor<1x1x1x1x1x3x3x4xf32>
}

// CHECK-LABEL: @along_depth_only
// CHECK-NEXT: barracuda.reshape {{.*}} : tensor<1x1x1x1x1x5x12x2xf32>
// CHECK:      barracuda.conv {{.*}} : tensor<1x1x1x1x1x3x12x2xf32>
// CHECK-NEXT: barracuda.reshape
func.func @along_depth_only(%x: tensor<1x1x1x1x5x3x4x2xf32>, %w: tensor<1x1x2x1x3x1x1x2xf32>) -> tensor<1x1x1x1x3x3x4x2xf32> {
  %y = barracuda.conv %x, %w strides=[1, 1, 1] : tensor<1x1x1x1x3x3x4x2xf32>
  return %y : tensor<1x1x1x1x3x3x4x2xf32>
}

// CHECK-LABEL: @transposed_conv
// CHECK: barracuda.pad {{.*}} axes=W pads=[0, 1]
// CHECK: dense<{{\[+}}3.0], [2.0], [1.0{{\]+}}>
// CHECK-NEXT: barracuda.conv {{.*}} strides=[1, 1] pads=[0, 1, 0, 1]
// OTHER-LABEL: @transposed_conv
// OTHER: barracuda.conv_transpose {{.*}} strides=[2] :
// OTHER-NEXT: barracuda.slice {{.*}} axes=W starts=[1]
func.func @transposed_conv(%x: tensor<1x1x1x1x1x1x4x1xf32>) -> tensor<1x1x1x1x1x1x8x1xf32> {
  %w = barracuda.constant dense<[[[[[[[[1.0], [2.0], [3.0]]]]]]]]> : tensor<1x1x1x1x1x1x3x1xf32>
  %y = barracuda.conv_transpose %x, %w strides=[2] pads=[1, 0] : tensor<1x1x1x1x1x1x8x1xf32>
  return %y : tensor<1x1x1x1x1x1x8x1xf32>
}
