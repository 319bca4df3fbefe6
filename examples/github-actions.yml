# Steps for a job that has checked out its repository and installed onnx-autodiff.
- name: Compile and check the training model
  run: |
    mkdir -p build
    autodiff models/model.onnx -o build/model.onnx --strict --json > build/report.json

- name: Keep the model, or the report of what went wrong
  if: always()
  uses: actions/upload-artifact@v4
  with:
    name: training-model
    path: build/
