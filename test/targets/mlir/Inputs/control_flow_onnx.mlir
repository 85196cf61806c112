// opt-tool format 1
builtin.module attributes {onnx.graph_name = "control_flow"} {
  func.func @main_graph(%0: tensor<?x9xf32> {onnx.name = "x", onnx.dim_params = "0:N"}, %1: tensor<i1> {onnx.name = "flag"}, %2: tensor<i64> {onnx.name = "trip_count"}) -> (tensor<?xf32> {onnx.name = "y", onnx.dim_params = "0:N"}) {
    %3 = onnx.Constant dense<1> : tensor<1xi64> loc(""("axes"))
    %4 = onnx.Constant #onnx.stored<"control_flow_onnx.mlir.47b1a3b9.weights", 64, 0x85D421AA> : tensor<9x9xf32> loc(""("w"))
    %5 = onnx.Constant #onnx.stored<"control_flow_onnx.mlir.47b1a3b9.weights", 448, 0xD4C4D06B> : tensor<9x9xf32> loc(""("v"))
    %6 = "onnx.If"(%1) ({
      %7 = "onnx.MatMul"(%0, %4) : (tensor<?x9xf32>, tensor<9x9xf32>) -> tensor<?x9xf32> loc(""("a"))
      onnx.Yield %7 : tensor<?x9xf32>
    }, {
      %8 = "onnx.Neg"(%0) : (tensor<?x9xf32>) -> tensor<?x9xf32> loc(""("b"))
      onnx.Yield %8 : tensor<?x9xf32>
    }) : (tensor<i1>) -> tensor<?x9xf32> loc(""("selected"))
    %9 = "onnx.NoValue"() <{value}> : () -> none
    %10 = "onnx.Loop"(%2, %9, %6) ({
    ^bb0(%11: tensor<i64>, %12: tensor<i1>, %13: tensor<?x9xf32>):
      %14 = "onnx.Identity"(%12) : (tensor<i1>) -> tensor<i1> loc(""("c_out"))
      %15 = "onnx.MatMul"(%13, %5) : (tensor<?x9xf32>, tensor<9x9xf32>) -> tensor<?x9xf32> loc(""("projected"))
      %16 = "onnx.Sin"(%15) : (tensor<?x9xf32>) -> tensor<?x9xf32> loc(""("h_out"))
      onnx.Yield %14, %16 : tensor<i1>, tensor<?x9xf32>
    }) : (tensor<i64>, none, tensor<?x9xf32>) -> tensor<?x9xf32> loc(""("state"))
    %17 = "onnx.ReduceSum"(%10, %3) <{keepdims = 0 : si64}> : (tensor<?x9xf32>, tensor<1xi64>) -> tensor<?xf32> loc(""("y"))
    onnx.Return %17 : tensor<?xf32>
  }
  "onnx.EntryPoint"() <{func = @main_graph}> : () -> ()
}
