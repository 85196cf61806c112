// RUN: opt-tool %s -p 'decompose{layers=layer_norm,rms_norm,group_norm,softmax,reduce_l2,reduce_sum_square}' | filecheck %s
// RUN: opt-tool %s -p 'decompose{layers=layer_norm,rms_norm,group_norm,softmax,reduce_l2,reduce_sum_square}' | filecheck %s --check-prefix=UNCHANGED

// UNCHANGED-NOT: barracuda.transpose

!image = tensor<1x1x1x1x1x3x5x6xf32>
!vector = tensor<1x1x1x1x1x1x1x6xf32>

// A scale of all ones emits no mul.
// CHECK-LABEL: @layer_norm
// CHECK-NEXT: %[[MEAN:.*]] = barracuda.reduce_mean %[[X:.*]] axes=C
// CHECK-NEXT: %[[D:.*]] = barracuda.sub %[[X]], %[[MEAN]]
// CHECK:      %[[F:.*]] = barracuda.reciprocal
// CHECK-NEXT: %[[Y:.*]] = barracuda.mul %[[D]], %[[F]]
// CHECK-NEXT: barracuda.relu %[[Y]]
func.func @layer_norm(%x: !image) -> !image {
  %ones = barracuda.constant dense<1.0> : !vector
  %y = barracuda.layer_norm %x, %ones axes=C epsilon=0.001 activation=relu : !image
  return %y : !image
}

// CHECK-LABEL: @rms_norm
// CHECK-NOT: barracuda.sub
func.func @rms_norm(%x: !image, %s: !vector) -> !image {
  %y = barracuda.rms_norm %x, %s axes=C epsilon=0.001 : !image
  return %y : !image
}

// Only the means are reshaped, and the scale is folded into the reciprocal standard deviation.
// CHECK-LABEL: @group_norm
// CHECK-NEXT: barracuda.reduce_mean %{{.*}} axes=HW
// CHECK-NEXT: barracuda.reshape %{{.*}} : tensor<1x1x1x1x1x1x2x3xf32>
// CHECK:      barracuda.reciprocal
// CHECK-NEXT: barracuda.mul {{.*}} : tensor<1x1x1x1x1x1x1x6xf32>
// CHECK-NEXT: barracuda.mul {{.*}} : tensor<1x1x1x1x1x3x5x6xf32>
func.func @group_norm(%x: !image, %s: !vector, %b: !vector) -> !image {
  %y = barracuda.group_norm %x, %s, %b groups=2 epsilon=0.001 : !image
  return %y : !image
}

// CHECK-LABEL: @softmax
// CHECK-NEXT: barracuda.reduce_max %{{.*}} axes=H
// CHECK-NEXT: barracuda.sub
// CHECK-NEXT: barracuda.exp
// CHECK-NEXT: barracuda.reduce_sum %{{.*}} axes=H
// CHECK-NEXT: barracuda.div
func.func @softmax(%x: !image) -> !image {
  %y = barracuda.softmax %x axis=H : !image
  return %y : !image
}

// reduce_l2 of integers is not decomposed, because sqrt requires floats.
// CHECK-LABEL: @reduce_l2
// CHECK-NEXT: barracuda.mul
// CHECK-NEXT: barracuda.reduce_sum
// CHECK-NEXT: barracuda.sqrt
// CHECK-NEXT: barracuda.reduce_l2 {{.*}}xi32>
func.func @reduce_l2(%x: !image, %i: tensor<1x1x1x1x1x1x1x6xi32>) -> (!vector, tensor<1x1x1x1x1x1x1x1xi32>) {
  %y = barracuda.reduce_l2 %x axes=HW : !vector
  %z = barracuda.reduce_l2 %i axes=C : tensor<1x1x1x1x1x1x1x1xi32>
  return %y, %z : !vector, tensor<1x1x1x1x1x1x1x1xi32>
}
