"""`make apps`: our files in MediaPipe Tasks and in LiteRT.js, beside their source models."""
