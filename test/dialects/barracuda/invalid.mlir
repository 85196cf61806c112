// RUN: opt-tool %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<1x8x8x4xf32>) {
  // expected-error @+1 {{requires tensors of rank 8, got tensor<1x8x8x4xf32>}}
  %y = barracuda.relu %x : tensor<1x8x8x4xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x8x8x4xf32>, %w: tensor<1x1x6x1x1x3x3x4xf32>) {
  // expected-error @+1 {{result type is tensor<1x1x1x1x1x8x8x6xf32>, expected tensor<1x1x1x1x1x6x6x6xf32>}}
  %y = barracuda.conv %x, %w strides=[1, 1] : tensor<1x1x1x1x1x8x8x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x8x8x4xf32>, %w: tensor<1x1x6x1x1x1x1x3xf32>) {
  // expected-error @+1 {{input channel count is 4, expected 3}}
  %y = barracuda.conv %x, %w strides=[1, 1] : tensor<1x1x1x1x1x8x8x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x2x1x8x8x4xf32>) {
  // expected-error @+1 {{operand 'input' may use only the slots NHWC, but has type tensor<1x1x1x2x1x8x8x4xf32>, which uses T}}
  %y = barracuda.max_pool %x kernel=[1, 1] strides=[1, 1] : tensor<1x1x1x2x1x8x8x4xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x1x2x4xf32>, %y: tensor<1x1x1x1x1x1x4x1xf32>) {
  // expected-error @+1 {{in slot W}}
  %z = barracuda.add %x, %y : tensor<1x1x1x1x1x1x4x4xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x1x2x4xf32>) {
  // expected-error @+1 {{result element count is 6, expected 8}}
  %y = barracuda.reshape %x : tensor<1x1x1x1x1x1x1x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x1x2x4xf32>) {
  // expected-error @+1 {{parameter 'perm' must contain all of SRNTDHWC, got CW}}
  %y = barracuda.transpose %x perm=CW : tensor<1x1x1x1x1x1x4x2xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x1x2x4xf32>) {
  // expected-error @+1 {{did you mean 'axis'?}}
  %y = barracuda.softmax %x axes=C : tensor<1x1x1x1x1x1x2x4xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x8x8x4xf32>, %w: tensor<1x1x6x1x1x1x1x1xf32>) {
  // expected-error @+1 {{parameter 'groups' must be positive and divide the output channel count (6), got 4}}
  %y = barracuda.conv %x, %w strides=[1, 1] groups=4 : tensor<1x1x1x1x1x8x8x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x8x8x4xf32>) {
  // expected-error @+1 {{'strides' must be positive, got [1, 0]}}
  %y = barracuda.max_pool %x kernel=[1, 1] strides=[1, 0] : tensor<1x1x1x1x1x8x8x4xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x8x8x4xf32>) {
  // expected-error @+1 {{parameter 'mode': expected one of nearest, linear, cubic, got area}}
  %y = barracuda.resize %x scales=[1.0, 1.0] mode=area : tensor<1x1x1x1x1x8x8x4xf32>
  return
}

// -----

func.func @f(%x: tensor<1x1x1x1x1x1x1x4xui8>) {
  // expected-error @+1 {{requires parameter 'direction'}}
  %y = barracuda.bit_shift %x, %x : tensor<1x1x1x1x1x1x1x4xui8>
  return
}
