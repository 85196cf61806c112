// RUN: opt-tool %s --pass 'prepare-quantization{static=true}' --check | filecheck %s

!rows = tensor<1x1x1x1x1x1x3x2xf32>
!heads = tensor<1x1x1x1x1x2x3x2xf32>

func.func @main_graph(%x: !rows, %per_head: !heads) -> (!heads, !heads, !rows, !rows) {
  // All heads read the same input, so they are one dense layer, which absorbs the bias.
  // CHECK:      barracuda.dense %x, %{{\w+}}, %{{\w+}} : tensor<1x1x1x1x1x1x3x4xf32>
  // CHECK-NEXT: barracuda.reshape
  // CHECK-NEXT: barracuda.transpose
  // CHECK-NOT:  barracuda.add
  %w = barracuda.constant dense<[[[[[[[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [7.0, 8.0]]]]]]]]> : tensor<1x1x1x1x1x2x2x2xf32>
  %b = barracuda.constant dense<[[[[[[[[1.0, 2.0]], [[3.0, 4.0]]]]]]]]> : tensor<1x1x1x1x1x2x1x2xf32>
  %product = barracuda.matmul %x, %w : !heads
  %a = barracuda.add %b, %product : !heads

  // CHECK: barracuda.matmul %per_head
  %v = barracuda.constant dense<2.0> : tensor<1x1x1x1x1x2x2x2xf32>
  %c = barracuda.matmul %per_head, %v : !heads

  // Integer kernels fuse only relu and relu6.
  // CHECK:      %[[LINEAR:\w+]] = barracuda.dense %x, %u :
  // CHECK-NEXT: %[[GATE:\w+]] = barracuda.sigmoid %[[LINEAR]]
  // CHECK-NEXT: barracuda.mul %[[LINEAR]], %[[GATE]]
  // CHECK-NEXT: barracuda.dense %x, %u activation=relu6
  %u = barracuda.constant dense<0.5> : tensor<1x1x2x1x1x1x1x2xf32>
  %d = barracuda.dense %x, %u activation=swish : !rows
  %e = barracuda.dense %x, %u activation=relu6 : !rows
  return %a, %c, %d, %e : !heads, !heads, !rows, !rows
}
