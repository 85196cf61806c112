// RUN: opt-tool %s -p 'decompose{layers=recurrent}' | filecheck %s
// RUN: opt-tool %s -p 'decompose{layers=recurrent}' | filecheck %s --check-prefix=UNCHANGED

// UNCHANGED-NOT: barracuda.transpose

!weights = tensor<1x1x1x1x1x1x4x4xf32>

// One dense layer projects all time steps. The last step runs first, without a recurrent term.
// CHECK-LABEL: @batch_major_in_reverse
// CHECK:      %[[PROJECTION:.*]] = barracuda.dense {{.*}} : tensor<1x1x1x1x1x3x2x4xf32>
// CHECK-NEXT: barracuda.slice %[[PROJECTION]] axes=W starts=[1] ends=[2]
// CHECK-NEXT: %[[LAST:.*]] = barracuda.tanh
// CHECK-NEXT: barracuda.slice %[[PROJECTION]] axes=W starts=[0] ends=[1]
// CHECK-NEXT: barracuda.dense %[[LAST]]
// CHECK:      %[[FIRST:.*]] = barracuda.tanh
// CHECK:      barracuda.concat %[[FIRST]], %[[LAST]] axis=W
func.func @batch_major_in_reverse(%x: tensor<1x1x1x1x1x3x2x4xf32>) -> tensor<1x1x1x1x1x3x2x4xf32> {
  %w = barracuda.constant dense<0.5> : !weights
  %y = barracuda.rnn %x, %w, %w direction=reverse slots=[WHC, HWC, HWC, WDHC] : tensor<1x1x1x1x1x3x2x4xf32>
  return %y : tensor<1x1x1x1x1x3x2x4xf32>
}

// CHECK-LABEL: @dynamic_sequence_length
// CHECK: barracuda.rnn
func.func @dynamic_sequence_length(%x: tensor<1x1x1x1x1x?x2x4xf32>) -> tensor<1x1x1x1x1x?x2x4xf32> {
  %w = barracuda.constant dense<0.5> : !weights
  %y = barracuda.rnn %x, %w, %w slots=[HWC, HWC, HWC, HDWC] : tensor<1x1x1x1x1x?x2x4xf32>
  return %y : tensor<1x1x1x1x1x?x2x4xf32>
}
