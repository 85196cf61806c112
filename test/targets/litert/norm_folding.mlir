// RUN: opt-tool %s -p litert-tune | filecheck %s

!image = tensor<1x1x1x1x1x8x8x2xf32>
!vector = tensor<1x1x1x1x1x1x1x2xf32>
!matrix = tensor<1x1x2x1x1x1x1x2xf32>

// The weights become 2 * 5, and the bias 1 + 2 * 3 * 5.
// CHECK-LABEL: @dense_user
// CHECK:       barracuda.layer_norm %x, %{{[0-9]+}} axes=C
// CHECK-NEXT:  barracuda.constant dense<10.0>
// CHECK-NEXT:  barracuda.constant dense<31.0>
// CHECK-NEXT:  barracuda.dense
func.func @dense_user(%x: !image) -> !image {
  %scale = barracuda.constant dense<2.0> : !vector
  %shift = barracuda.constant dense<3.0> : !vector
  %w = barracuda.constant dense<5.0> : !matrix
  %bias = barracuda.constant dense<1.0> : !vector
  %n = barracuda.layer_norm %x, %scale, %shift axes=C epsilon=1.0e-05 : !image
  %y = barracuda.dense %n, %w, %bias : !image
  return %y : !image
}

// A folded shift would apply to the padding too.
// CHECK-LABEL: @padded_user
// CHECK:       barracuda.layer_norm %x, %scale, %shift
func.func @padded_user(%x: !image) -> !image {
  %scale = barracuda.constant dense<2.0> : !vector
  %shift = barracuda.constant dense<3.0> : !vector
  %w = barracuda.constant dense<5.0> : tensor<1x1x2x1x1x3x3x2xf32>
  %bias = barracuda.constant dense<1.0> : !vector
  %n = barracuda.layer_norm %x, %scale, %shift axes=C epsilon=1.0e-05 : !image
  %y = barracuda.conv %n, %w, %bias strides=[1, 1] pads=[1, 1, 1, 1] : !image
  return %y : !image
}

// The first norm is also a result, and the user of the second has no bias for the shift.
// CHECK-LABEL:   @unfoldable_users
// CHECK-COUNT-2: barracuda.layer_norm %{{.*}}, %scale, %shift
func.func @unfoldable_users(%x: !image) -> (!image, !image) {
  %scale = barracuda.constant dense<2.0> : !vector
  %shift = barracuda.constant dense<3.0> : !vector
  %w = barracuda.constant dense<5.0> : !matrix
  %w2 = barracuda.constant dense<7.0> : !matrix
  %bias = barracuda.constant dense<1.0> : !vector
  %n = barracuda.layer_norm %x, %scale, %shift axes=C epsilon=1.0e-05 : !image
  %a = barracuda.dense %n, %w, %bias : !image
  %m = barracuda.layer_norm %a, %scale, %shift axes=C epsilon=1.0e-05 : !image
  %y = barracuda.dense %m, %w2 : !image
  return %n, %y : !image, !image
}

// The removed scale compensates for one more tap in the first kernel. The second has no padding.
// CHECK-LABEL:   @dilated_tiles
// CHECK-NOT:     barracuda.slice
// CHECK:         barracuda.conv %x, {{.*}} pads=[2, 2, 2, 2]
// CHECK:         barracuda.conv %x, {{.*}} dilations=[3, 3]
// CHECK-COUNT-2: barracuda.conv %x, {{.*}} dilations=[6, 3]
// CHECK-COUNT-2: barracuda.conv %x, {{.*}} dilations=[3, 6]
// CHECK:         barracuda.dense
// CHECK-NOT:     dilations
func.func @dilated_tiles(%x: !image) -> tensor<1x1x1x1x1x2x2x2xf32> {
  %kernel = barracuda.constant dense<1.0> : tensor<1x1x2x1x1x7x7x1xf32>
  %kernel2 = barracuda.constant dense<2.0> : tensor<1x1x2x1x1x7x7x1xf32>
  %scale = barracuda.constant dense<2.0> : !vector
  %w = barracuda.constant dense<5.0> : !matrix
  %a = barracuda.conv %x, %kernel strides=[1, 1] pads=[3, 3, 3, 3] groups=2 : !image
  %n = barracuda.rms_norm %a, %scale axes=C epsilon=1.0e-05 : !image
  %b = barracuda.dense %n, %w : !image
  %y = barracuda.conv %b, %kernel2 strides=[1, 1] groups=2 : tensor<1x1x1x1x1x2x2x2xf32>
  return %y : tensor<1x1x1x1x1x2x2x2xf32>
}
