// RUN: opt-tool %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{%later is used before it is defined}}
  %0 = "onnx.Relu"(%later) : (tensor<2xf32>) -> tensor<2xf32>
  %later = "onnx.Relu"(%0) : (tensor<2xf32>) -> tensor<2xf32>
  onnx.Return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @below {{unknown op 'onnx.Rellu'; did you mean 'onnx.Relu'?}}
  %0 = "onnx.Rellu"(%x) : (tensor<2xf32>) -> tensor<2xf32>
}

// -----

// expected-error @+1 {{unterminated string}}
func.func @f() attributes {a = "a string that is long enough to hang a lexer that backtracks

// -----

// A line that hits the line cache is still checked against the types of its operands.
func.func @f(%x: tensor<2xf32>, %y: tensor<3xf32>) {
  %0 = "onnx.Relu"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  %1 = "onnx.Relu"(%y) : (tensor<2xf32>) -> tensor<2xf32> // expected-error {{tensor<3xf32>}}
  %2 = "onnx.Relu"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  onnx.Return
}

// -----

// expected-error @+1 {{the type requires 3 elements, got 2}}
%0 = onnx.Constant dense<[1, 2]> : tensor<3xi64>

// -----

// expected-error @+1 {{brackets and commas do not match the shape}}
%0 = onnx.Constant dense<[[1, 2, 3], [4]]> : tensor<2x2xi64>

// -----

// expected-error @+1 {{256 does not fit the element type}}
%0 = onnx.Constant dense<256> : tensor<ui8>

// -----

// expected-error @+1 {{the type requires 8 bytes, got 6}}
%0 = onnx.Constant dense<"0x000000000000"> : tensor<2xf32>

// -----

// expected-error-re @+1 {{a constant of {{[0-9,]+}} bytes exceeds the limit}}
%0 = onnx.Constant dense<1.0> : tensor<100000x100000x100000xf32>

// -----

// expected-error @+1 {{these weights were elided}}
%0 = onnx.Constant dense_resource<__elided__> : tensor<100xf32>

// -----

func.func @f(%x: tensor<2xf32>) -> tensor<3xf32> {
  // expected-error @+1 {{result 0 has type tensor<2xf32>, but is declared as tensor<3xf32>}}
  onnx.Return %x : tensor<2xf32>
}

// -----

// expected-error @+1 {{must end in onnx.Return or func.return}}
func.func @f(%x: tensor<2xf32>) {
  %0 = "onnx.Relu"(%x) : (tensor<2xf32>) -> tensor<2xf32>
}

// -----

func.func @f(%x: tensor<2xf32>) {
  "onnx.Return"() : () -> () // expected-error {{must be the last op of its block}}
  onnx.Return
}

// -----

func.func @f(%x: tensor<2xi1>) {
  // expected-error @+1 {{node 'act' (onnx.Relu): operand 'X' does not support type tensor(bool)}}
  %0 = "onnx.Relu"(%x) : (tensor<2xi1>) -> tensor<2xi1> loc("act")
  onnx.Return
}

// -----

// expected-error @+1 {{input 0: 'onnx.dim_params' names axis 1 of a rank-1 tensor}}
func.func @f(%x: tensor<?xf32> {onnx.dim_params = "1:n"}) {
  onnx.Return
}

// -----

// expected-error @+1 {{input 0: slots other than 'NC' must have size 1}}
func.func @f(%x: tensor<1x1x1x1x1x4x1x3xf32> {barracuda.slots = "NC"}) {
  onnx.Return
}

// -----

// expected-error @+1 {{two inputs are named 'x'}}
func.func @f(%a: tensor<f32> {onnx.name = "x"}, %b: tensor<f32> {onnx.name = "x"}) {
  onnx.Return
}

// -----

func.func @f(%x: tensor<2x2xf32>) {
  // expected-error @+1 {{unknown attribute 'axs'; did you mean 'axis'?}}
  %0 = "onnx.Softmax"(%x) {axs = 0 : si64} : (tensor<2x2xf32>) -> tensor<2x2xf32>
  onnx.Return
}

// -----

// expected-error @+1 {{each region must be one block}}
"onnx.Custom"() ({}) {function_name = "f"} : () -> ()

// -----

// expected-error @+1 {{by zero}}
module attributes {a = affine_map<() -> (1 floordiv 0)>} {}

// -----

// expected-error @+1 {{sparse<...> is not supported}}
%0 = onnx.Constant {sparse_value = sparse<[[0]], [1.0]> : tensor<3xf32>} : tensor<3xf32>
