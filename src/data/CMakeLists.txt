tonic_layer(data SOURCES corpus.cpp packer.cpp reader.cpp sources.cpp USES text)
