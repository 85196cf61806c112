// RUN: opt-tool %s -p 'decompose{layers=count_include_pad,ceil_mode,pool_3d,resize}' | filecheck %s

// Explicit pads count in the average; the padding that ceil_mode adds does not.
// CHECK-LABEL: @count_include_pad
// CHECK-NEXT: barracuda.pad {{.*}} axes=W pads=[1, 1]
// CHECK-NEXT: barracuda.avg_pool {{.*}} strides=[2] pads=[0, 1] kernel=[3] :
func.func @count_include_pad(%x: tensor<1x1x1x1x1x1x6x1xf32>) -> tensor<1x1x1x1x1x1x4x1xf32> {
  %y = barracuda.avg_pool %x strides=[2] pads=[1, 1] kernel=[3] ceil_mode=true count_include_pad=true : tensor<1x1x1x1x1x1x4x1xf32>
  return %y : tensor<1x1x1x1x1x1x4x1xf32>
}

// CHECK-LABEL: @ceil_mode
// CHECK-NEXT: barracuda.max_pool {{.*}} strides=[2, 2] pads=[0, 0, 1, 0] kernel=[2, 2] :
func.func @ceil_mode(%x: tensor<1x1x1x1x1x5x4x1xf32>) -> tensor<1x1x1x1x1x3x2x1xf32> {
  %y = barracuda.max_pool %x strides=[2, 2] kernel=[2, 2] ceil_mode=true : tensor<1x1x1x1x1x3x2x1xf32>
  return %y : tensor<1x1x1x1x1x3x2x1xf32>
}

// CHECK-LABEL: @pool_3d
// CHECK: barracuda.max_pool {{.*}} kernel=[2, 2] : tensor<1x1x?x1x1x2x3x5xf32>
// CHECK: barracuda.max_pool {{.*}} kernel=[2, 1] : tensor<1x1x?x1x1x2x6x5xf32>
func.func @pool_3d(%x: tensor<1x1x?x1x4x4x6x5xf32>) -> tensor<1x1x?x1x2x2x3x5xf32> {
  %y = barracuda.max_pool %x strides=[2, 2, 2] kernel=[2, 2, 2] : tensor<1x1x?x1x2x2x3x5xf32>
  return %y : tensor<1x1x?x1x2x2x3x5xf32>
}

// CHECK-LABEL: @aligned_corners
// CHECK: dense<{{\[+}}0, 0, 1{{\]+}}>
// CHECK: dense<1>
// CHECK: dense<{{\[+}}1.0], [0.5], [1.0{{\]+}}>
// CHECK: dense<{{\[+}}0.0], [0.5], [0.0{{\]+}}>
// CHECK: barracuda.add
func.func @aligned_corners(%x: tensor<1x1x1x1x1x1x2x1xf32>) -> tensor<1x1x1x1x1x1x3x1xf32> {
  %y = barracuda.resize %x sizes=[3] mode=linear coordinates=align_corners : tensor<1x1x1x1x1x1x3x1xf32>
  return %y : tensor<1x1x1x1x1x1x3x1xf32>
}

// CHECK-LABEL: @dynamic_size
// CHECK-NEXT: barracuda.resize
func.func @dynamic_size(%x: tensor<1x1x1x1x1x1x?x1xf32>) -> tensor<1x1x1x1x1x1x3x1xf32> {
  %y = barracuda.resize %x sizes=[3] : tensor<1x1x1x1x1x1x3x1xf32>
  return %y : tensor<1x1x1x1x1x1x3x1xf32>
}
