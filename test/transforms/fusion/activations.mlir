// RUN: opt-tool %s --pass fuse-activations --check | filecheck %s

!vector = tensor<1x1x1x1x1x1x1x2xf32>
!rows = tensor<1x1x1x1x1x1x2x2xf32>
!batch = tensor<1x1x2x1x1x1x1x2xf32>

func.func @main_graph(%x: !rows, %w: !batch, %v: !vector) -> (!batch, !rows, !rows, !rows, !rows, !rows) {
  // CHECK:      %[[DENSE:\w+]] = barracuda.dense %x, %w activation=relu6
  // CHECK-NEXT: barracuda.transpose %[[DENSE]]
  // CHECK-NEXT: barracuda.reshape
  %a1 = barracuda.dense %x, %w : !rows
  %a2 = barracuda.transpose %a1 perm=SRNTDHCW : !rows
  %a3 = barracuda.reshape %a2 : !batch
  %a = barracuda.relu6 %a3 : !batch

  // A layer fuses at most one activation.
  // CHECK-NEXT: barracuda.instance_norm {{.*}}activation=relu
  // CHECK-NEXT: barracuda.tanh
  %b1 = barracuda.instance_norm %x, %v, %v epsilon=0.001 : !rows
  %b2 = barracuda.relu %b1 : !rows
  %b = barracuda.tanh %b2 : !rows

  // Only default parameters fuse, whether explicit or omitted.
  // CHECK-NEXT: barracuda.conv {{.*}}activation=leaky_relu
  // CHECK-NEXT: barracuda.conv
  // CHECK-NEXT: barracuda.leaky_relu
  %c1 = barracuda.conv %x, %w strides=[1] : !rows
  %c = barracuda.leaky_relu %c1 alpha=0.01 : !rows
  %d1 = barracuda.conv %x, %w strides=[1] : !rows
  %d = barracuda.leaky_relu %d1 alpha=0.2 : !rows

  // CHECK-NEXT: %seen = barracuda.dense %x, %w :
  // CHECK-NEXT: barracuda.relu %seen
  %seen = barracuda.dense %x, %w : !rows
  %e = barracuda.relu %seen : !rows
  func.return %a, %b, %c, %d, %seen, %e : !batch, !rows, !rows, !rows, !rows, !rows
}
