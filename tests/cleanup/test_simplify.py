import tensorflow as tf

from fixtures import graphs


def test_a_write_still_waits_for_a_read_inside_a_call():
    with tf.Graph().as_default() as graph:
        total = tf.Variable(1.0)
        tf.group(total.initializer, name="start")

        def step(x):
            before = tf.function(lambda: total + x, autograph=False)()
            total.assign(100.0)
            return before

        x = tf.compat.v1.placeholder("float32", [], "x")
        tf.identity(tf.function(step, autograph=False)(x), "y")
    after = graphs.transform(graph.as_graph_def(), "simplify", fetches=["start", "y"])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(after.SerializeToString()), name="")
        results = {(session.run("start"), session.run("y:0", {"x:0": 1}))[1] for _ in range(300)}
    assert results == {2}
