// RUN: opt-tool %s -p litert-tune --elide-weights | filecheck %s

!image = tensor<1x1x1x1x1x12x12x3xf32>
!doubled = tensor<1x1x1x1x1x24x24x3xf32>
// Only the first resize has periodic taps.
// CHECK-LABEL:   @cubic_resize
// CHECK:         barracuda.pad %x axes=W {{.*}} mode=edge
// CHECK:         barracuda.pad {{.*}} axes=H {{.*}} mode=edge
// CHECK-COUNT-3: barracuda.resize
func.func @cubic_resize(%x: !image) -> (!doubled, !doubled, !doubled, tensor<1x1x1x1x1x18x18x3xf32>) {
  %a = barracuda.resize %x scales=[2.0, 2.0] mode=cubic : !doubled
  %b = barracuda.resize %x scales=[2.0, 2.0] mode=cubic coordinates=align_corners : !doubled
  %c = barracuda.resize %x scales=[2.0, 2.0] mode=cubic exclude_outside=true : !doubled
  %d = barracuda.resize %x scales=[1.5, 1.5] mode=cubic : tensor<1x1x1x1x1x18x18x3xf32>
  return %a, %b, %c, %d : !doubled, !doubled, !doubled, tensor<1x1x1x1x1x18x18x3xf32>
}

!coarse = tensor<1x1x1x1x1x12x12x64xf32>
!fine = tensor<1x1x1x1x1x24x24x64xf32>
!concatenated = tensor<1x1x1x1x1x24x24x128xf32>
// The upsampled channels are multiplied before the resize. The others remain a convolution.
// CHECK-LABEL:   @skip_connection
// CHECK-NOT:     barracuda.resize
// CHECK-COUNT-9: barracuda.dense
// CHECK:         barracuda.conv %skip
func.func @skip_connection(%x: !coarse, %skip: !fine) -> !fine {
  %w = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x3x3x128xf32>
  %upsampled = barracuda.resize %x scales=[2.0, 2.0] : !fine
  %input = barracuda.concat %upsampled, %skip axis=C : !concatenated
  %y = barracuda.conv %input, %w strides=[1, 1] pads=[1, 1, 1, 1] : !fine
  return %y : !fine
}

// A linear resize does not repeat pixels.
// CHECK-LABEL: @interpolated_skip_connection
// CHECK:       barracuda.conv %input, %w
func.func @interpolated_skip_connection(%x: !coarse, %skip: !fine) -> !fine {
  %w = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x3x3x128xf32>
  %upsampled = barracuda.resize %x scales=[2.0, 2.0] mode=linear : !fine
  %input = barracuda.concat %upsampled, %skip axis=C : !concatenated
  %y = barracuda.conv %input, %w strides=[1, 1] pads=[1, 1, 1, 1] : !fine
  return %y : !fine
}

// One dense layer computes the four phases of 3 channels. Those of 64 channels fill their tiles.
// CHECK-LABEL: @transposed_conv
// CHECK:       barracuda.dense %x, {{.*}} : tensor<1x1x1x1x1x12x12x12xf32>
// CHECK-NEXT:  barracuda.depth_to_space
// CHECK-NOT:   barracuda.depth_to_space
// CHECK:       return
func.func @transposed_conv(%x: !coarse) -> (!doubled, !fine) {
  %narrow = barracuda.constant dense<1.0> : tensor<1x1x3x1x1x2x2x64xf32>
  %y = barracuda.conv_transpose %x, %narrow strides=[2, 2] : !doubled
  %wide = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x2x2x64xf32>
  %z = barracuda.conv_transpose %x, %wide strides=[2, 2] : !fine
  return %y, %z : !doubled, !fine
}

// With 64 channels, LiteRT's resize is faster than the two copies.
// CHECK-LABEL: @nearest_resize
// CHECK:       barracuda.concat %x, %x axis=C
// CHECK-NEXT:  barracuda.concat {{.*}} axis=W
// CHECK-NEXT:  barracuda.reshape
// CHECK-NEXT:  barracuda.resize %features
func.func @nearest_resize(%x: !image, %features: !coarse) -> (!doubled, !fine) {
  %y = barracuda.resize %x scales=[2.0, 2.0] : !doubled
  %z = barracuda.resize %features scales=[2.0, 2.0] : !fine
  return %y, %z : !doubled, !fine
}
