// RUN: opt-tool %s --pass fuse-dense-bias --check | filecheck %s

!vector = tensor<1x1x1x1x1x1x1x2xf32>
!rows = tensor<1x1x1x1x1x1x2x2xf32>
!batch = tensor<1x1x2x1x1x1x1x2xf32>
!column = tensor<1x1x1x1x1x1x2x1xf32>

func.func @main_graph(%x: !rows) -> (!batch, !rows, !rows, !rows, !rows, !rows) {
  %w = barracuda.constant dense<[[[[[[[[1.0, 2.0]]]]], [[[[[3.0, 4.0]]]]]]]]> : !batch
  %v = barracuda.constant dense<[[[[[[[[1.0, 2.0]]]]]]]]> : !vector
  %u = barracuda.constant dense<[[[[[[[[1.0], [2.0]]]]]]]]> : !column

  // CHECK:      %[[BIAS:\w+]] = barracuda.constant dense<{{\[*}}-1.0, -2.0]
  // CHECK-NEXT: %[[DENSE:\w+]] = barracuda.dense %x, %w, %[[BIAS]]
  // CHECK-NEXT: barracuda.reshape %[[DENSE]]
  %a1 = barracuda.dense %x, %w : !rows
  %a2 = barracuda.reshape %a1 : !batch
  %a = barracuda.sub %a2, %v : !batch

  // No fusion of a per-row constant, of a constant minuend, or after an activation.
  // CHECK:      %b = barracuda.add
  // CHECK:      %c = barracuda.sub
  // CHECK:      %d = barracuda.add
  %b1 = barracuda.dense %x, %w : !rows
  %b = barracuda.add %b1, %u : !rows
  %c1 = barracuda.dense %x, %w : !rows
  %c = barracuda.sub %v, %c1 : !rows
  %d1 = barracuda.dense %x, %w activation=relu : !rows
  %d = barracuda.add %d1, %v : !rows

  // CHECK:      barracuda.scale_bias %x
  // CHECK-NEXT: %f1 = barracuda.mul
  %e1 = barracuda.mul %v, %x : !rows
  %e = barracuda.add %e1, %v : !rows
  %f1 = barracuda.mul %x, %x : !rows
  %f = barracuda.add %f1, %v : !rows
  func.return %a, %b, %c, %d, %e, %f : !batch, !rows, !rows, !rows, !rows, !rows
}
