// RUN: opt-tool %s --pass 'apply-quantization{default=static}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: opt-tool %s --pass 'apply-quantization{default=static int8-io=true}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix IO

!vector = tensor<1x1x1x1x1x1x1x2xf32>
!column = tensor<1x1x1x1x1x1x2x1xf32>

// IO: func.func @main_graph(%x: tensor<1x1x1x1x1x1x1x2xi8>{{.*}} -> (tensor<1x1x1x1x1x1x2x1xi8>
func.func @main_graph(%x: !vector {quantization.range = [-64.0, 63.5]}) -> !column {
  // CHECK:      %[[SCALE:\w+]] = barracuda.constant dense<0.5>
  // CHECK-NEXT: %[[ZERO:\w+]] = barracuda.constant dense<0>
  // CHECK-NEXT: %[[Q:\w+]] = barracuda.quantize %x, %[[SCALE]], %[[ZERO]]
  // CHECK-NEXT: %[[X:\w+]] = barracuda.dequantize %[[Q]], %[[SCALE]], %[[ZERO]]

  // The scale of the bias is that of the input times that of the weights.
  // CHECK-NEXT: barracuda.constant dense<6> : tensor<1x1x1x1x1x1x1x2xi32>
  // CHECK-NEXT: barracuda.constant dense<0.5>
  // CHECK:      %a = barracuda.dense %[[X]]
  // CHECK:      barracuda.quantize %a
  %w = barracuda.constant dense<127.0> : tensor<1x1x2x1x1x1x1x2xf32>
  %bias = barracuda.constant dense<3.0> : !vector
  %a = barracuda.dense %x, %w, %bias {quantization.range = [-128.0, 127.0]} : !vector

  // The add clamps its own result, so there is no pair before the relu.
  // CHECK:      %b = barracuda.add
  // CHECK-NEXT: %c = barracuda.relu %b
  // CHECK-NEXT: barracuda.constant dense<2.0>
  // CHECK-NEXT: barracuda.constant dense<-128>
  %b = barracuda.add %a, %a : !vector
  %c = barracuda.relu %b {quantization.range = [0.0, 510.0]} : !vector

  // Data movement propagates the parameters.
  // CHECK:      %d = barracuda.reshape
  // CHECK-NEXT: barracuda.constant dense<2.0>
  %d = barracuda.reshape %c : !column

  // CHECK:      %e = barracuda.sigmoid
  // CHECK-NEXT: barracuda.constant dense<0.00390625>
  %e = barracuda.sigmoid %d : !column
  return %e : !column
}

// -----

!vector = tensor<1x1x1x1x1x1x1x2xf32>

func.func @main_graph(%x: !vector {quantization.range = [-1.0, 1.0]}) -> (!vector, !vector) {
  // A mask does not set the scale of its constant, and a float user reads the unrounded input.
  // CHECK:      barracuda.constant dense<{{\[+}}127, -128{{\]+}}>
  // CHECK-NEXT: barracuda.constant dense<0.50196{{.*}}>
  // CHECK:      barracuda.exp %x
  %mask = barracuda.constant dense<[[[[[[[[0.0, -1.0e+30]]]]]]]]> : !vector
  %a = barracuda.add %x, %mask {quantization.range = [-128.0, 1.0]} : !vector
  %b = barracuda.exp %x {quantization.precision = "float"} : !vector
  return %a, %b : !vector, !vector
}

// -----

!vector = tensor<1x1x1x1x1x1x1x2xf32>

func.func @main_graph(%x: !vector) -> !vector {
  // expected-error @below {{the static layer's operand has no 'quantization.range'}}
  %y = barracuda.sigmoid %x : !vector
  return %y : !vector
}
