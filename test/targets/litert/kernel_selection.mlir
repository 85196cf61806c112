// RUN: opt-tool %s -p prepare-litert --elide-weights | filecheck %s --check-prefixes CHECK,EXACT
// RUN: opt-tool %s -p enable-fast-math,prepare-litert --elide-weights | filecheck %s --check-prefixes CHECK,FAST

!image = tensor<1x1x?x1x1x8x8x128xf32>
!narrow = tensor<1x1x1x1x1x32x32x1xf32>
!indices = tensor<1x1x1x1x1x1x32x32xi32>

// XNNPACK's fully connected operator has the half-width kernel for 200 outputs, but not for 192.
// CHECK-LABEL: @full_width_kernel
// CHECK:       barracuda.reshape %x : tensor<1x1x?x1x1x1x64x128xf32>
// CHECK-NEXT:  barracuda.conv {{.*}}, %w, %bias activation=relu strides=[2, 1]
// CHECK:       barracuda.dense %x, %w2, %bias2
func.func @full_width_kernel(%x: !image) -> (tensor<1x1x?x1x1x8x8x200xf32>, tensor<1x1x?x1x1x8x8x192xf32>) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x200x1x1x1x1x128xf32>
  %bias = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x1x1x200xf32>
  %y = barracuda.dense %x, %w, %bias activation=relu : tensor<1x1x?x1x1x8x8x200xf32>
  %w2 = barracuda.constant dense<1.0> : tensor<1x1x192x1x1x1x1x128xf32>
  %bias2 = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x1x1x192xf32>
  %z = barracuda.dense %x, %w2, %bias2 : tensor<1x1x?x1x1x8x8x192xf32>
  return %y, %z : tensor<1x1x?x1x1x8x8x200xf32>, tensor<1x1x?x1x1x8x8x192xf32>
}

// 40 outputs leave a remainder of 8, which fills a half-width tile. 44 outputs leave 12.
// CHECK-LABEL: @remainder_channels
// EXACT:       barracuda.conv %x, {{.*}}x32xf32>
// EXACT:       barracuda.conv %x, {{.*}}x8xf32>
// EXACT-NEXT:  barracuda.concat
// EXACT:       barracuda.conv %x, %w2
func.func @remainder_channels(%x: !image) -> (tensor<1x1x?x1x1x6x6x40xf32>, tensor<1x1x?x1x1x6x6x44xf32>) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x40x1x1x3x3x128xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] : tensor<1x1x?x1x1x6x6x40xf32>
  %w2 = barracuda.constant dense<1.0> : tensor<1x1x44x1x1x3x3x128xf32>
  %z = barracuda.conv %x, %w2 strides=[1, 1] : tensor<1x1x?x1x1x6x6x44xf32>
  return %y, %z : tensor<1x1x?x1x1x6x6x40xf32>, tensor<1x1x?x1x1x6x6x44xf32>
}

// A fused multiply-add could change the result of `floor`.
// CHECK-LABEL: @scale_bias
// EXACT-NOT:   barracuda.conv
// FAST:        barracuda.conv %x, {{.*}}, %bias strides=[1, 1] groups=128
// CHECK:       barracuda.mul %x, %scale
// EXACT-NOT:   barracuda.conv
func.func @scale_bias(%x: !image) -> (!image, !image) {
  %scale = barracuda.constant dense<2.0> : tensor<1x1x1x1x1x1x1x128xf32>
  %bias = barracuda.constant dense<3.0> : tensor<1x1x1x1x1x1x1x128xf32>
  %y = barracuda.scale_bias %x, %scale, %bias : !image
  %a = barracuda.scale_bias %x, %scale, %bias : !image
  %z = barracuda.floor %a : !image
  return %y, %z : !image, !image
}

// CHECK-LABEL: @short_concat
// CHECK:       %[[FIRST:.*]] = barracuda.concat %x, %x, %x, %x, %x axis=C
// CHECK-NEXT:  barracuda.concat %[[FIRST]], %x axis=C
// CHECK-NEXT:  %z = barracuda.concat
// CHECK-NEXT:  return
func.func @short_concat(%x: !narrow) -> tensor<1x1x1x1x1x32x32x36xf32> {
  %y = barracuda.concat %x, %x, %x, %x, %x, %x axis=C : tensor<1x1x1x1x1x32x32x6xf32>
  %z = barracuda.concat %y, %y, %y, %y, %y, %y axis=C : tensor<1x1x1x1x1x32x32x36xf32>
  return %z : tensor<1x1x1x1x1x32x32x36xf32>
}

// CHECK-LABEL: @integer_clamp
// CHECK:       %[[ZEROS:.*]] = barracuda.sub %x, %x
// CHECK-NEXT:  barracuda.max %x, %[[ZEROS]]
// CHECK-NEXT:  barracuda.min %{{.*}}, %nine
func.func @integer_clamp(%x: !indices) -> !indices {
  %zero = barracuda.constant dense<0> : tensor<1x1x1x1x1x1x1x1xi32>
  %nine = barracuda.constant dense<9> : tensor<1x1x1x1x1x1x1x1xi32>
  %a = barracuda.max %x, %zero : !indices
  %y = barracuda.min %a, %nine : !indices
  return %y : !indices
}
