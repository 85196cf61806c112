// RUN: opt-tool %s -p litert-layers | filecheck %s
// RUN: opt-tool %s -p litert-layers | filecheck %s --check-prefix=UNCHANGED

// UNCHANGED-NOT: barracuda.transpose

!image = tensor<1x1x1x1x1x4x4x8xf32>

// CHECK-LABEL: @native_layers_are_unchanged
// CHECK-NEXT: barracuda.conv {{.*}} activation=relu6
// CHECK-NEXT: barracuda.gelu
// CHECK-NEXT: barracuda.softmax
// CHECK-NEXT: barracuda.avg_pool {{.*}} pads=[1, 1, 1, 1]
// CHECK-NEXT: return
func.func @native_layers_are_unchanged(%x: !image, %w: tensor<1x1x8x1x1x1x1x8xf32>) -> !image {
  %a = barracuda.conv %x, %w strides=[1, 1] activation=relu6 : !image
  %b = barracuda.gelu %a : !image
  %c = barracuda.softmax %b axis=C : !image
  %y = barracuda.avg_pool %c kernel=[3, 3] strides=[1, 1] pads=[1, 1, 1, 1] : !image
  return %y : !image
}

// CHECK-LABEL: @unsupported_parameters_are_decomposed
// CHECK-NEXT: barracuda.conv %{{.*}} strides=[1, 1] :
// CHECK-NEXT: barracuda.tanh
// CHECK-NEXT: barracuda.reduce_max %{{.*}} axes=W
// CHECK:      barracuda.pad
// CHECK-NEXT: barracuda.avg_pool
// CHECK:      barracuda.mul
func.func @unsupported_parameters_are_decomposed(%x: !image, %w: tensor<1x1x8x1x1x1x1x8xf32>) -> !image {
  %a = barracuda.conv %x, %w strides=[1, 1] activation=tanh : !image
  %b = barracuda.softmax %a axis=W : !image
  %y = barracuda.avg_pool %b kernel=[3, 3] strides=[1, 1] pads=[2, 2, 0, 0] : !image
  return %y : !image
}

// CHECK-LABEL: @reflect_padding
// CHECK-NEXT: %[[TOP:.*]] = barracuda.slice %[[X:.*]] axes=H starts=[1] ends=[2]
// CHECK-NEXT: %[[BOTTOM:.*]] = barracuda.slice %[[X]] axes=H starts=[2] ends=[3]
// CHECK-NEXT: barracuda.concat %[[TOP]], %[[X]], %[[BOTTOM]] axis=H
func.func @reflect_padding(%x: !image) -> tensor<1x1x1x1x1x6x4x8xf32> {
  %y = barracuda.pad %x axes=H pads=[1, 1] mode=reflect : tensor<1x1x1x1x1x6x4x8xf32>
  return %y : tensor<1x1x1x1x1x6x4x8xf32>
}

// CHECK-LABEL: @pixel_shuffle
// CHECK: barracuda.constant dense<{{\[*}}0.0, 4.0, 1.0, 5.0, 2.0, 6.0, 3.0, 7.0]
// CHECK: barracuda.depth_to_space %{{.*}} block=2 :
func.func @pixel_shuffle(%x: !image) -> tensor<1x1x1x1x1x8x8x2xf32> {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x1x8xf32>
  %b = barracuda.constant dense<[[[[[[[[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]]]]]]]]> : tensor<1x1x1x1x1x1x1x8xf32>
  %a = barracuda.conv %x, %w, %b strides=[1, 1] : !image
  %y = barracuda.depth_to_space %a block=2 mode=CRD : tensor<1x1x1x1x1x8x8x2xf32>
  return %y : tensor<1x1x1x1x1x8x8x2xf32>
}

// CHECK-LABEL: @high_rank
// CHECK-NEXT: barracuda.reshape %{{.*}} : tensor<1x1x8x1x1x1x2x8xf32>
// CHECK-NEXT: barracuda.reduce_sum %{{.*}} axes=W
func.func @high_rank(%x: tensor<1x2x2x2x2x2x2x2xf32>) -> tensor<1x2x2x2x1x2x2x2xf32> {
  %y = barracuda.reduce_sum %x axes=D : tensor<1x2x2x2x1x2x2x2xf32>
  return %y : tensor<1x2x2x2x1x2x2x2xf32>
}

// An int64 division is narrowed if its operands fit int32, and otherwise built from remainders.
!long = tensor<1x1x1x1x1x1x1x1xi64>
// CHECK-LABEL: @int64_division
// CHECK: barracuda.div {{.*}}xi32>
// CHECK: barracuda.mod {{.*}}xi64>
// CHECK-NOT: barracuda.div
func.func @int64_division(%x: !image, %n: !long) -> (!long, !long) {
  %two = barracuda.constant dense<2> : !long
  %size = barracuda.size %x axis=N : !long
  %a = barracuda.div %size, %two : !long
  %b = barracuda.div %n, %two : !long
  return %a, %b : !long, !long
}
