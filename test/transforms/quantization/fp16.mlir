// RUN: opt-tool %s --pass quantize-fp16 | filecheck %s

!vector = tensor<1x1x1x1x1x1x1x2xf32>
!weights = tensor<1x1x2x1x1x1x1x2xf32>

func.func @main_graph(%x: !vector) -> (!vector, !vector, !vector, !vector) {
  // A user that does not read the constant as a weight or a bias keeps the exact values.
  // CHECK:      %[[W16:\w+]] = barracuda.constant {{.*}}2x1x1x1x1x2xf16>
  // CHECK-NEXT: %[[W:\w+]] = barracuda.cast %[[W16]]
  // CHECK-NEXT: %b = barracuda.constant {{.*}}xf32>
  // CHECK-NEXT: %[[B16:\w+]] = barracuda.constant {{.*}}xf16>
  // CHECK-NEXT: %[[B:\w+]] = barracuda.cast %[[B16]]
  // CHECK-NEXT: barracuda.dense %x, %[[W]], %[[B]]
  // CHECK-NEXT: barracuda.mul %x, %b
  %w = barracuda.constant dense<0.1> : !weights
  %b = barracuda.constant dense<0.3> : !vector
  %y = barracuda.dense %x, %w, %b : !vector
  %z = barracuda.mul %x, %b : !vector

  // These would overflow and underflow.
  // CHECK: barracuda.dense %x, %large
  // CHECK: barracuda.dense %x, %small
  %large = barracuda.constant dense<70000.0> : !weights
  %u = barracuda.dense %x, %large : !vector
  %small = barracuda.constant dense<1.0e-7> : !weights
  %v = barracuda.dense %x, %small : !vector
  return %y, %z, %u, %v : !vector, !vector, !vector, !vector
}
