// RUN: opt-tool %s --split-input-file -p prepare-nn | filecheck %s

// Burst uses the top padding as the left padding too.
// CHECK-LABEL: @unequal_top_and_left_pads
// CHECK:      barracuda.pad {{.*}} axes=W pads=[1, 1]
// CHECK-NEXT: barracuda.conv {{.*}} strides=[1, 1] groups=2
// CHECK:      dense<{{.*}}> : tensor<1x1x1x1x1x1x1x1xf32>
// CHECK-NEXT: barracuda.pad {{.*}} axes=H pads=[1, 1]
// CHECK-NEXT: barracuda.max_pool {{.*}} strides=[1, 1] kernel=[3, 1]
// CHECK-NEXT: barracuda.max_pool {{.*}} pads=[1, 1, 1, 1]
!image = tensor<1x1x1x1x1x4x5x2xf32>
func.func @unequal_top_and_left_pads(%x: !image) -> !image {
  %w = barracuda.constant dense<1.0> : tensor<1x1x2x1x1x1x3x1xf32>
  %a = barracuda.conv %x, %w strides=[1, 1] pads=[0, 1, 0, 1] groups=2 : !image
  %b = barracuda.max_pool %a strides=[1, 1] pads=[1, 0, 1, 0] kernel=[3, 1] : !image
  %y = barracuda.max_pool %b strides=[1, 1] pads=[1, 1, 1, 1] kernel=[3, 3] : !image
  return %y : !image
}

// -----

// CHECK-LABEL: @fused_activations
// CHECK:      barracuda.dense {{.*}} activation=swish
// CHECK-NEXT: barracuda.dense %{{[^ ]*}}, %{{[^ ]*}} :
// CHECK-NEXT: barracuda.elu
!row = tensor<1x1x1x1x1x1x1x4xf32>
func.func @fused_activations(%x: !row) -> !row {
  %w = barracuda.constant dense<1.0> : tensor<1x1x4x1x1x1x1x4xf32>
  %a = barracuda.dense %x, %w activation=swish : !row
  %y = barracuda.dense %a, %w activation=elu : !row
  return %y : !row
}

// -----

// CHECK-LABEL: @shared_weights
// CHECK-NEXT: %[[W:.*]] = barracuda.constant
// CHECK-NEXT: barracuda.matmul %{{.*}}, %[[W]]
// CHECK-NEXT: barracuda.matmul %{{.*}}, %[[W]]
!row = tensor<1x1x1x1x1x1x1x256xf32>
func.func @shared_weights(%x: !row) -> !row {
  %w = barracuda.constant dense<1.0> : tensor<1x1x256x1x1x1x1x256xf32>
  %a = barracuda.dense %x, %w : !row
  %y = barracuda.dense %a, %w : !row
  return %y : !row
}

// -----

// StridedSlice would round the length 7 / 3 down to 2.
// CHECK-LABEL: @slice_steps
// CHECK:      barracuda.gather
// CHECK-NEXT: barracuda.slice {{.*}} steps=[2]
func.func @slice_steps(%x: tensor<1x1x1x1x1x1x1x7xf32>) -> tensor<1x1x1x1x1x1x1x2xf32> {
  %a = barracuda.slice %x axes=C starts=[0] ends=[7] steps=[3] : tensor<1x1x1x1x1x1x1x3xf32>
  %y = barracuda.slice %a axes=C starts=[0] ends=[3] steps=[2] : tensor<1x1x1x1x1x1x1x2xf32>
  return %y : tensor<1x1x1x1x1x1x1x2xf32>
}

// -----

// CHECK-LABEL: @truncation
// CHECK-NEXT: barracuda.sign
// CHECK-NEXT: barracuda.abs
// CHECK-NEXT: barracuda.floor
// CHECK-NEXT: barracuda.mul
// CHECK-NEXT: barracuda.cast
// CHECK-NEXT: barracuda.round
// CHECK-NEXT: barracuda.cast
!integers = tensor<1x1x1x1x1x1x1x4xi64>
func.func @truncation(%x: tensor<1x1x1x1x1x1x1x4xf32>) -> (!integers, !integers) {
  %y = barracuda.cast %x : !integers
  %rounded = barracuda.round %x : tensor<1x1x1x1x1x1x1x4xf32>
  %z = barracuda.cast %rounded : !integers
  return %y, %z : !integers, !integers
}

// -----

// CHECK-LABEL: @broadcast_condition
// CHECK:      barracuda.fill_like
// CHECK-NEXT: %[[CONDITION:.*]] = barracuda.or
// CHECK-NEXT: barracuda.where %[[CONDITION]]
!matrix = tensor<1x1x3x1x1x1x1x4xf32>
func.func @broadcast_condition(%c: tensor<1x1x3x1x1x1x1x1xi1>, %a: !matrix, %b: !matrix) -> !matrix {
  %y = barracuda.where %c, %a, %b : !matrix
  return %y : !matrix
}

// -----

// CHECK-LABEL: @batched_matmul
// CHECK-NEXT: barracuda.transpose {{.*}} perm=SRNTDHCW
// CHECK-NEXT: barracuda.expand {{.*}} : tensor<1x1x2x1x1x3x5x4xf32>
// CHECK-NEXT: barracuda.matmul %{{[^ ]*}}, %{{[^ ]*}} :
func.func @batched_matmul(%a: tensor<1x1x2x1x1x3x4x5xf32>, %b: tensor<1x1x1x1x1x3x4x5xf32>) -> tensor<1x1x2x1x1x3x4x4xf32> {
  %y = barracuda.matmul %a, %b transpose_right=true : tensor<1x1x2x1x1x3x4x4xf32>
  return %y : tensor<1x1x2x1x1x3x4x4xf32>
}

// -----

// CHECK-LABEL: @rank_5_operands
// CHECK:      barracuda.add {{.*}} : tensor<1x1x1x1x1x1x24x5xf32>
// CHECK-NEXT: barracuda.reshape
// CHECK-NEXT: barracuda.reduce_sum {{.*}} axes=D
// CHECK-NEXT: barracuda.reduce_sum {{.*}} axes=W
func.func @rank_5_operands(%x: tensor<1x1x1x1x2x3x4x5xf32>, %b: tensor<1x1x1x1x1x1x1x5xf32>) -> tensor<1x1x1x1x1x3x1x5xf32> {
  %a = barracuda.add %x, %b : tensor<1x1x1x1x2x3x4x5xf32>
  %y = barracuda.reduce_sum %a axes=NDW : tensor<1x1x1x1x1x3x1x5xf32>
  return %y : tensor<1x1x1x1x1x3x1x5xf32>
}

// -----

// Only a reduction whose operand can be infinite is rescaled.
// CHECK-LABEL: @reduction_of_infinities
// CHECK:      %[[HALF:.*]] = barracuda.mul
// CHECK-NEXT: %[[MAXIMUM:.*]] = barracuda.reduce_max %[[HALF]]
// CHECK-NEXT: dense<2.0>
// CHECK-NEXT: barracuda.mul %[[MAXIMUM]]
// CHECK:      barracuda.equal
// CHECK-NEXT: barracuda.tanh
// CHECK-NEXT: barracuda.reduce_min
// CHECK-NEXT: return
!scalar = tensor<1x1x1x1x1x1x1x1xf32>
!flag = tensor<1x1x1x1x1x1x1x1xi1>
func.func @reduction_of_infinities(%x: tensor<1x1x1x1x1x1x1x4xf32>) -> (!flag, !scalar) {
  %maximum = barracuda.reduce_max %x axes=C : !scalar
  %negative_infinity = barracuda.constant dense<0xFF800000> : !scalar
  %y = barracuda.equal %maximum, %negative_infinity : !flag
  %bounded = barracuda.tanh %x : tensor<1x1x1x1x1x1x1x4xf32>
  %z = barracuda.reduce_min %bounded axes=C : !scalar
  return %y, %z : !flag, !scalar
}
