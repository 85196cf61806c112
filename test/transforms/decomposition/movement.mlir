// RUN: opt-tool %s -p 'decompose{layers=pad_crop,pad_gather,pad_concat,slice_steps,depth_space,negative_indices,quantize,dequantize}' | filecheck %s

!row = tensor<1x1x1x1x1x1x1x4xf32>

// CHECK-LABEL: @wrap_and_crop
// CHECK-NEXT: barracuda.slice {{.*}} axes=C starts=[1]
// CHECK-NEXT: dense<{{\[+}}0, 1, 2, 0{{\]+}}>
// CHECK-NEXT: barracuda.gather {{.*}} axis=C
func.func @wrap_and_crop(%x: !row) -> !row {
  %y = barracuda.pad %x axes=C pads=[-1, 1] mode=wrap : !row
  return %y : !row
}

// CHECK-LABEL: @pad_batch
// CHECK: barracuda.expand {{.*}} : tensor<1x1x2x1x1x1x1x4xf32>
// CHECK-NEXT: barracuda.concat {{.*}} axis=N
func.func @pad_batch(%x: !row) -> tensor<1x1x3x1x1x1x1x4xf32> {
  %y = barracuda.pad %x axes=N pads=[2, 0] : tensor<1x1x3x1x1x1x1x4xf32>
  return %y : tensor<1x1x3x1x1x1x1x4xf32>
}

// CHECK-LABEL: @slice_steps
// CHECK-NEXT: dense<{{\[+}}3, 0{{\]+}}>
// CHECK-NEXT: barracuda.gather
// CHECK-NEXT: barracuda.slice
func.func @slice_steps(%x: !row) -> tensor<1x1x1x1x1x1x1x1xf32> {
  %a = barracuda.slice %x axes=C starts=[-1] ends=[-9] steps=[-3] : tensor<1x1x1x1x1x1x1x2xf32>
  %y = barracuda.slice %a axes=C starts=[1] ends=[2] : tensor<1x1x1x1x1x1x1x1xf32>
  return %y : tensor<1x1x1x1x1x1x1x1xf32>
}

// CHECK-LABEL: @pixel_shuffle
// CHECK-NEXT: barracuda.reshape {{.*}} : tensor<1x1x5x1x7x3x2x2xf32>
// CHECK-NEXT: barracuda.transpose {{.*}} perm=SRNTWDCH
func.func @pixel_shuffle(%x: tensor<1x1x1x1x1x5x7x12xf32>) -> tensor<1x1x1x1x1x10x14x3xf32> {
  %y = barracuda.depth_to_space %x block=2 mode=CRD : tensor<1x1x1x1x1x10x14x3xf32>
  return %y : tensor<1x1x1x1x1x10x14x3xf32>
}

// CHECK-LABEL: @negative_indices
// CHECK-NEXT: dense<{{\[+}}3, 0, 2, 1{{\]+}}>
func.func @negative_indices(%x: !row) -> !row {
  %i = barracuda.constant dense<[[[[[[[[-1, -4, 2, 1]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xi64>
  %y = barracuda.gather %x, %i axis=C : !row
  return %y : !row
}

// CHECK-LABEL: @quantized_tensor
// CHECK:      barracuda.div
// CHECK-NEXT: barracuda.round
// CHECK-NEXT: barracuda.clip {{.*}} min=-128.0 max=127.0
// CHECK:      dense<{{\[+}}-1.0, 0.0, 0.5, 63.5{{\]+}}>
// CHECK-NEXT: return
func.func @quantized_tensor(%x: !row) -> (tensor<1x1x1x1x1x1x1x4xi8>, !row) {
  %s = barracuda.constant dense<0.5> : tensor<1x1x1x1x1x1x1x1xf32>
  %q = barracuda.quantize %x, %s : tensor<1x1x1x1x1x1x1x4xi8>
  %w = barracuda.constant dense<[[[[[[[[-2, 0, 1, 127]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xi8>
  %y = barracuda.dequantize %w, %s : !row
  return %q, %y : tensor<1x1x1x1x1x1x1x4xi8>, !row
}
