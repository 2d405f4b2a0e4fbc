"""Runs one file in `tflite-runtime`. It is a script for that package's own environment.

    python older_runner.py MODEL.tflite INPUTS.npy OUTPUTS.npy

Each row of the inputs is one call. An input that is also an output is a state, and is fed back.
"""

import sys

import numpy as np


def main(model, inputs, outputs):
    from tflite_runtime.interpreter import Interpreter

    interpreter = Interpreter(model)
    ports = interpreter.get_signature_list()["serving_default"]
    run = interpreter.get_signature_runner("serving_default")
    states = {
        name: np.zeros(port["shape"], port["dtype"])
        for name, port in run.get_input_details().items()
        if name in ports["outputs"]
    }
    (given,), (wanted,) = (set(ports[side]) - set(states) for side in ("inputs", "outputs"))
    results = []
    for row in np.load(inputs):
        found = run(**{given: row}, **states)
        states = {name: found[name] for name in states}
        results.append(found[wanted])
    np.save(outputs, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
